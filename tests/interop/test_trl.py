"""An exported base model in TRL, which ends each example by appending the end token's spelling."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import stoker
from support import prose, write_jsonl

pytestmark = pytest.mark.oracle("trl")

ANSWERS = {"Who feeds the boiler?": " The stoker.", "Who hears the train?": " Her brother."}


@pytest.mark.parametrize("several_documents", [False, True])
def test_an_exported_base_model_learns_to_stop(several_documents, story, tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    source = story
    if several_documents:
        source = write_jsonl(tmp_path / "texts.jsonl", [prose(seed, 30) for seed in range(40)])
    run = stoker.train(source, tmp_path / "run", preset="tiny", steps=20, settings={"train.device": "cpu"})
    folder, end = stoker.export(run, tmp_path / "base"), stoker.load(run, device="cpu").tokenizer.end_id

    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in ANSWERS.items()]
    options = {"max_steps": 80, "learning_rate": 5e-3, "per_device_train_batch_size": 2, "use_cpu": True, "bf16": False}
    config = SFTConfig(str(tmp_path / "work"), report_to="none", save_strategy="no", disable_tqdm=True, **options)
    trainer = SFTTrainer(str(folder), config, train_dataset=Dataset.from_list(rows))
    assert [row["input_ids"][-1] for row in trainer.train_dataset] == [end, end]
    trainer.train()
    trainer.save_model(tmp_path / "tuned")

    tuned = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned", dtype=torch.float32)
    tokenizer, ours = AutoTokenizer.from_pretrained(tmp_path / "tuned"), stoker.load(tmp_path / "tuned", device="cpu")
    for prompt, answer in ANSWERS.items():
        inputs = tokenizer(prompt, return_tensors="pt")
        reply = tuned.generate(**inputs, max_new_tokens=30)[0, inputs.input_ids.shape[1] :].tolist()
        assert (tokenizer.decode(reply[:-1]), reply[-1]) == (answer, end)
        assert ours.generate(prompt, max_tokens=30, temperature=0) == answer
