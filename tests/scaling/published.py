"""Megatron-LM's Table 1 and Llama 3's Table 4 as workloads. The tables are in the public test data."""

import json
from typing import NamedTuple

from stoker.cost_model.step_time import FITTED, Software, step_time
from stoker.cost_model.workload import Workload
from stoker.hardware.cards import CARDS, Card
from stoker.model import ModelSpec, flops_per_token
from stoker.optim import OptimizerSettings
from stoker.parallel import ParallelSettings
from support import GPT2

# Constants are fitted to these rows, and to no others.
FITTING = {"1.7B", "7.5B", "39.1B", "145.6B", "529.6B", "405B on 8192 × 8192"}
SCORE_BYTES = 47  # fitted, for Megatron-LM's unfused attention
ADAMW = OptimizerSettings(kind="adamw")


class Run(NamedTuple):
    name: str
    work: Workload
    card: Card
    software: Software
    flops: float  # of a step, as its paper counts them
    tflops: float  # published, for each GPU

    def predicted(self, constants=FITTED):
        seconds = sum(step_time(self.work, self.card, self.software, constants))
        return self.flops / seconds / self.work.parallel.devices / 1e12


def tables(shared_data):
    return json.loads((shared_data / "scaling" / "published_tables.json").read_text())


def megatron(table):
    """The table does not say how many chunks were interleaved, so it is the fewest that divide."""
    context, vocab = table["seq_len"], table["vocab"]
    for row in table["rows"]:
        layers, width = row["layers"], row["hidden"]
        spec = ModelSpec(vocab_size=vocab, context=context, layers=layers, width=width, heads=row["heads"], **GPT2)
        chunks = next(count for count in range(2, layers + 1) if layers // row["pp"] % count == 0)
        degrees = {"devices": row["gpus"], "tensor": row["tp"], "pipeline": row["pp"]}
        parallel = ParallelSettings(**degrees, zero=0, schedule="interleaved", chunks=chunks)
        work = Workload(spec, ADAMW, parallel, row["batch"], row["microbatch"], "full")
        more = context / (6 * width) + vocab / (16 * layers * width)
        flops = 96 * row["batch"] * context * layers * width**2 * (1 + more)  # its equation 3
        software = Software(SCORE_BYTES, splits_sequences=False, overlaps=False)
        yield Run(f"{row['params_b']}B", work, CARDS["a100"], software, flops, row["tflops_per_gpu"])


def llama(table):
    """Its embedding and its head each take the place of a layer, and a chunk is one layer. Its FSDP keeps the weights
    gathered through a step, as ZeRO 1 does. A context rank is a data rank with a part of one sequence."""
    shape = {"vocab_size": 128_256, "width": 16384, "heads": 128, "kv_heads": 8, "hidden": 53248}
    for row in table["rows"]:
        spec, batch = ModelSpec(**shape, layers=128, context=row["seq_len"]), row["batch_per_dp"] * row["dp"]
        degrees = {"devices": row["gpus"], "tensor": row["tp"], "pipeline": row["pp"]}
        parallel = ParallelSettings(**degrees, zero=1, schedule="interleaved", chunks=128 // row["pp"])
        work = Workload(spec, ADAMW, parallel, batch, 1 / row["cp"])
        flops = flops_per_token(spec.model_copy(update={"layers": 126})) * work.step_tokens
        name = f"405B on {row['gpus']} × {row['seq_len']}"
        yield Run(
            name, work, CARDS["h100"], Software(balances=True, context_ranks=row["cp"]), flops, row["tflops_per_gpu"]
        )


def runs(shared_data):
    found = tables(shared_data)
    return [*megatron(found["megatron_2021_table1"]), *llama(found["llama3_405B"])]
