// How the manual's search ranks its results. Sphinx scores each word alone, so by itself it would put a page that has
// "predict" in one heading level with the page whose heading says "Prediction interval".
var Scorer = {
  // Sphinx's own weights, which a scorer must state again.
  objNameMatch: 11,
  objPartialMatch: 6,
  objPrio: { 0: 15, 1: 5, 2: -5 },
  objPrioDefault: 0,
  title: 15,
  partialTitle: 7,
  term: 5,
  partialTerm: 2,

  // A page gains most if its title holds the whole phrase, and less if a heading does. Among equals, a how-to guide leads.
  score: ([page, , , , score]) => {
    const phrase = (new URLSearchParams(window.location.search).get("q") ?? "").trim().toLowerCase();
    const holdsPhrase = (heading) => heading.toLowerCase().includes(phrase);
    const { docnames, titles, alltitles } = Search._index;
    const number = docnames.indexOf(page);

    const inTitle = holdsPhrase(titles[number]);
    const inHeading = Object.entries(alltitles).some(
      ([heading, places]) => holdsPhrase(heading) && places.some(([file]) => file === number),
    );
    return score + (inTitle ? 20 : inHeading ? 10 : 0) + (page.startsWith("how-to/") ? 3 : 0);
  },
};
