#![cfg_attr(fuzzing, no_main)]
cloister_fuzz::target!(chats);
