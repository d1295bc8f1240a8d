"""The engines of reverse and forward mode. They work on flat lists of tensors, and check nothing that users pass."""
