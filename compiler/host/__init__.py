"""The host program: from `host` ops to one flat Python function, and what that function needs when it runs."""
