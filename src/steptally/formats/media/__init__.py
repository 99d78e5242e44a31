"""Images, video, audio, tensors and histograms."""
