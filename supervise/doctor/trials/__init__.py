"""Scripts that the doctor runs by path, in the job's Python. They import nothing of ours."""
