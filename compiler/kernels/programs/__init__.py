"""A loop kernel after it has been interpreted: a list of launches that can be transformed, and then written as IR."""
