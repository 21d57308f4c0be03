const form = document.getElementById("filters");
const transcripts = document.querySelectorAll(".transcript");

function applyFilters() {
  const chosen = [...form.querySelectorAll("select")].filter((select) => select.value);
  let shown = 0;
  for (const transcript of transcripts) {
    transcript.hidden = chosen.some((select) => transcript.dataset[select.name] !== select.value);
    shown += !transcript.hidden;
  }
  document.getElementById("shown").textContent = `${shown} of ${transcripts.length}`;
}

form.addEventListener("change", applyFilters);
applyFilters();
