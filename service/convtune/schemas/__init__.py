"""What travels over HTTP, shared by the front end and its clients."""

SAFETENSORS = "application/x-safetensors"
JSON_LINES = "application/x-ndjson"
ALGORITHM_HEADER = "Convtune-Algorithm"
TIME_HEADER = "Convtune-Time-Us"
