"""The kinds of part that several families share. They import PyTorch only once it is needed."""
