"""How the outside follows a live run and speaks to it: status, requests, metrics and notifications."""
