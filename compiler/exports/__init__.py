"""`export` writes a function as a folder that C can link and `load` can run. Only `writing` needs the tracer."""
