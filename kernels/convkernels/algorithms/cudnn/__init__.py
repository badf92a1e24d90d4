"""cuDNN's execution plans, through nvidia-cudnn-frontend."""
