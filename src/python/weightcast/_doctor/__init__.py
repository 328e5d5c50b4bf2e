"""`weightcast doctor URL...`, which checks running servers without disturbing them."""
