"""The GPUs: which are the job's, what they have done, and what is wrong with them."""
