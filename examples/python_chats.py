"""Print chats about some of Python's built-in functions, as JSON Lines."""

import json

FUNCTIONS = (abs, callable, hash, len, oct, repr)
OPENINGS = ("", "Hello. ", "Hi! ", "One question: ", "Please help. ", "In Python: ")
QUESTIONS = ("What does {} do?", "What is {} for?", "Explain {}.", "Tell me about {}.", "How does {} work?")

for function in FUNCTIONS:
    answer = {"role": "assistant", "content": (function.__doc__ or "").splitlines()[0]}
    for opening in OPENINGS:
        for question in QUESTIONS:
            asked = {"role": "user", "content": opening + question.format(function.__name__)}
            print(json.dumps({"messages": [asked, answer]}))
