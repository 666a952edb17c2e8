"""Tracing: runs a call once and captures its graph, guards and outputs, as Dynamo does."""
