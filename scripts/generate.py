"""Load a saved checkpoint and let it answer: python scripts/generate.py FOLDER PROMPT"""

import sys

import transformers

import hf_gptq_qat  # noqa: F401 (registers the loader that keeps the weights packed)

if __name__ == "__main__":
    folder, prompt = sys.argv[1:]
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if tokenizer.chat_template:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    answer = model.generate(**inputs, max_new_tokens=32, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    print(f"\n> {prompt}\n{tokenizer.decode(answer, skip_special_tokens=True)}")
