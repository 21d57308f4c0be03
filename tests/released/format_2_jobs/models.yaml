gpt-a: {model: {model_name_or_path: gpt-4}, model_type: closed_source}
