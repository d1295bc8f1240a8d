"""From a graph to native code: simplify, lower, fuse, place, band, plan memory, describe, emit."""
