"""Stoker's own callbacks. Each module registers one, which says whether it applies to a run and where it goes.

 10  metrics        metrics.jsonl, TensorBoard and Weights & Biases
 15  pacing         keeps to a time budget
 20  signals        Ctrl-C, SIGTERM and Slurm's warning
 30  monitor        vitals.jsonl
 40  validation, or average if nothing is held out
 50  (the method's and the user's, unless they set `order`)
 60  tasks
 70  checkpoint
 80  samples
 90  noise_scale
100  progress
"""
