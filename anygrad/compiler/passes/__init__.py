"""Graph-level passes and analyses that run before lowering."""
