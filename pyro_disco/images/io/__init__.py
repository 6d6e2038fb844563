"""Read images and masks exactly, from arrays and from files, or refuse them."""
