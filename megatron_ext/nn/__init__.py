"""The modules that run an `architecture`. Each is written once, over the layers of any backend."""
