"""`supervise doctor`: tries each thing that a supervised job needs, for real."""
