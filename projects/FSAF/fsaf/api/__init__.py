"""The jobs that users start. The `fsaf` command and `train_net.py` only parse and call these."""
