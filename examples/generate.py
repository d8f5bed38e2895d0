"""Continue a prompt with an exported model, using only `transformers`: generate.py FOLDER PROMPT"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, logging, set_seed

folder, prompt = sys.argv[1:]
logging.disable_progress_bar()
set_seed(0)
tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
inputs = tokenizer(prompt, return_tensors="pt")
ids = model.generate(**inputs, do_sample=True, top_k=10, min_new_tokens=56, max_new_tokens=56, pad_token_id=0)
print(tokenizer.decode(ids[0]))
