"""What runs a converted file, without the code that builds one."""
