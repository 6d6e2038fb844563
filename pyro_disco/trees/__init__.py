"""Decision Tree Fields: trees choose a factor graph's energies from the image."""
