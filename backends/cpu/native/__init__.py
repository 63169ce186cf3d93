"""The host program as machine code: what allocates, launches and branches between kernels, with no Python in it."""
