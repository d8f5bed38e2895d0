"""Ask an exported model a question in its chat template, using only `transformers`: ask.py FOLDER QUESTION"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, logging

folder, question = sys.argv[1:]
logging.disable_progress_bar()
tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
chat = [{"role": "user", "content": question}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
ids = model.generate(**inputs, do_sample=False, max_new_tokens=64, pad_token_id=0)
print(tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
