"""Reading images and video, and making a tower's inputs from them, with Pillow and NumPy."""
