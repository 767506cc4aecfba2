"""`--reward`: reinforcement learning from a checkable reward, by GRPO (Shao et al. 2024)."""
