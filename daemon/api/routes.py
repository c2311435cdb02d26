"""Every route of the API."""

from . import admin, embeddings, infill, library, profiles, removal, rerank, tokens, trace
from .anthropic import messages
from .ollama import generate as ollama
from .ollama import models as ollama_models
from .openai import audio, chat, completions, models
from .responses import handlers as responses
from .route import Route
from .wire import EVENT_STREAM, JSON_LINES

ROUTES = (
    Route("POST", "/v1/chat/completions", chat.chat_completions, "Answer a conversation", EVENT_STREAM),
    Route("POST", "/v1/completions", completions.completions, "Continue a raw prompt", EVENT_STREAM),
    Route("GET", "/v1/models", models.list_models, "List the models on offer"),
    Route("GET", "/v1/models/{model:.+}", models.get_model, "Describe a model"),
    Route("POST", "/v1/responses", responses.create_response, "Create a response", EVENT_STREAM),
    Route("GET", "/v1/responses/{id}", responses.get_response, "Read a stored response"),
    Route("DELETE", "/v1/responses/{id}", responses.delete_response, "Forget a stored response"),
    Route("POST", "/v1/messages", messages.messages, "Answer a conversation", EVENT_STREAM),
    Route("POST", "/v1/messages/count_tokens", messages.count_tokens, "Count a conversation's tokens"),
    Route("POST", "/v1/embeddings", embeddings.embeddings, "Embed texts"),
    Route("POST", "/v1/rerank", rerank.rerank, "Rank documents by their relevance to a query"),
    Route("POST", "/v2/rerank", rerank.rerank, "The same, where Cohere's clients look for it"),
    Route("POST", "/v1/audio/transcriptions", audio.transcribe, "Transcribe", EVENT_STREAM, audio.AudioForm),
    Route("POST", "/v1/audio/translations", audio.translate, "Transcribe in English", form=audio.AudioForm),
    Route("POST", "/infill", infill.infill, "Fill a gap in a file", EVENT_STREAM),
    Route("POST", "/tokenize", tokens.tokenize, "Turn a text or a conversation into token ids"),
    Route("POST", "/detokenize", tokens.detokenize, "Turn token ids into text"),
    Route("POST", "/api/chat", ollama.chat, "Answer a conversation", JSON_LINES),
    Route("POST", "/api/generate", ollama.generate, "Answer a prompt", JSON_LINES),
    Route("POST", "/api/embed", embeddings.ollama_embed, "Embed texts, at unit length"),
    Route("POST", "/api/embeddings", embeddings.ollama_embedding, "Embed one text"),
    Route("GET", "/api/tags", ollama_models.tags, "List the models on offer"),
    Route("GET", "/api/ps", ollama_models.running, "List the loaded models"),
    Route("POST", "/api/show", ollama_models.show, "Describe a model"),
    Route("POST", "/api/pull", library.pull, "Download a model that is not on offer", JSON_LINES),
    Route("POST", "/api/create", profiles.create, "Make a profile of a model, or change the model's keys"),
    Route("POST", "/api/copy", profiles.copy, "Give a model or a profile another name"),
    Route("DELETE", "/api/delete", removal.delete, "Delete a downloaded model, or a profile"),
    Route("GET", "/api/version", ollama_models.version, "The release of Ollama whose API this is"),
    Route("GET", "/health", admin.health, "Whether requests can be served"),
    Route("GET", "/admin/status", admin.status, "Models, memory, running requests and totals"),
    Route("GET", "/admin/requests", trace.watch, "Watch rendered prompts and raw replies", JSON_LINES),
    Route("POST", "/admin/load", admin.load, "Load a model, and wait until it is ready"),
    Route("POST", "/admin/unload", admin.unload, "Unload a model once its running requests end"),
    Route("POST", "/admin/pin", admin.pin, "Keep a model loaded, or stop doing so"),
    Route("POST", "/admin/cancel", admin.cancel, "Cancel a running request"),
    Route("POST", "/admin/settings", profiles.settings, "Read or change a model's keys, or make a profile"),
    Route("POST", "/admin/search", library.search, "Find MLX conversions on Hugging Face"),
    Route("POST", "/admin/remove", removal.remove, "Begin to delete a model or a profile, or call that off"),
    Route("POST", "/admin/reload", admin.reload, "Read config.toml again"),
    Route("POST", "/admin/rescan", admin.rescan, "Look for models on disk now"),
)
