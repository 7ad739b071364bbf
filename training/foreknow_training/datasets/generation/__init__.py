"""Generation of questions and statements from fact tables and templates."""
