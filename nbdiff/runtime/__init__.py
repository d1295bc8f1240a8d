"""What compiled code runs on: native libraries, their disk cache, the thread pool and the way in from Python."""
