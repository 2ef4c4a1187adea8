"""Imports other toolkits' weights, from local files and from the Hugging Face Hub."""
