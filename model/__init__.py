"""The GPT: its shapes, its forward pass, generation, LoRA and the model folder."""
