#!lua
-- Does nothing. Redis refuses it when memory is full, as it does any script that does not say otherwise.
return 1
