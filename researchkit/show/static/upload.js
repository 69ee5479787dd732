// Sends a file in pieces, since Jupyter's server ends a connection on which a message exceeds 10 MB.
const PIECE = 2 ** 21;

function render({model, el}) {
  const input = Object.assign(document.createElement("input"), {type: "file", hidden: true});
  const button = Object.assign(document.createElement("button"), {className: "jupyter-button"});
  button.textContent = model.get("label");
  button.onclick = () => input.click();
  input.onchange = async () => {
    const [file] = input.files;
    for (let start = 0; file && (start < file.size || !start); start += PIECE) {
      const piece = await file.slice(start, start + PIECE).arrayBuffer();
      model.send({name: file.name, first: !start, last: start + PIECE >= file.size}, undefined, [piece]);
    }
    input.value = ""; // so that the same file can be chosen again
  };
  el.append(input, button);
}
export default {render};
