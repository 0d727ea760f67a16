"""Audio transformers and their front ends: PaSST, and the audio models of transformers."""
