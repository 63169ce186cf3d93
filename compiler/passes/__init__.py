"""The passes between the front end and a backend. `kcompile.pipeline` gives their order."""
