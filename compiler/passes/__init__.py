"""The passes between the front end and a backend. `kcompile.passes.pipeline` gives their order."""
