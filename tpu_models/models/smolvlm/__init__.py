"""SmolVLM and Idefics3: the model, and the preprocessing of its images."""
