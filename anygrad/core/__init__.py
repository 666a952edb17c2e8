"""`Tensor`, its storage and views, and the autograd tape."""
