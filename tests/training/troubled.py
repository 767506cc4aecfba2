"""`python troubled.py MISHAP ARGUMENTS...` is `stoker ARGUMENTS...`, with a mishap that is given as JSON."""

import json
import os
import resource
import sys

from stoker.cli import main
from stoker.training.objective import CausalLMLoss
from stoker.training.trainer import Trainer


def arrange(send=None, at=None, largest_file=None):
    """The signal `send` arrives within step `at`. A limit on the size of files fails a write as a full disk does."""
    if largest_file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    if send:
        run, loss_of, trainers = Trainer.train, CausalLMLoss.loss, []

        def noted(trainer, *arguments):
            trainers.append(trainer)
            return run(trainer, *arguments)

        def signalled(*arguments):
            if trainers and trainers[0].state.step == at:
                trainers.clear()
                os.kill(os.getpid(), send)
            return loss_of(*arguments)

        Trainer.train, CausalLMLoss.loss = noted, signalled


if __name__ == "__main__":
    arrange(**json.loads(sys.argv.pop(1)))
    main()
