"""`cefl review`: a local web page on which a user corrects a result directory."""
