"""Convolution through the Fourier transform."""
