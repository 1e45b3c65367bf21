"""What runs on the host: it builds the images and starts each stage in a runtime. It loads no torch."""
