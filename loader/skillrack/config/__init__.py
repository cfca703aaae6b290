"""Config files, in our own form and as other hosts write them."""
