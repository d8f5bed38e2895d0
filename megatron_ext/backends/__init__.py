"""Three suppliers of the same five layers. `config/backends.py` says what each can do, without torch."""
