"""The compiler's intermediate representations: graph, schedule and scalar expressions."""
