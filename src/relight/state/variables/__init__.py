"""The variables of a script that has no `Run`: finding those that training changes, and putting them back."""
