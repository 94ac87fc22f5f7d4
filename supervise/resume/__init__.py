"""Choosing the checkpoint of each attempt, handing it to the job, and confirming the resume."""
