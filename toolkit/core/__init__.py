"""The loop. It knows tensors and Accelerate, and nothing of transformers, datasets or flags."""
