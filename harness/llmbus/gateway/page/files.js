// The images and PDFs of a question. A file is { id, name, isPdf, thumbnail }, and `fileData` has its
// bytes. Every model takes a PDF, of which a text model reads the text.
const IMAGE_TYPES = ["png", "jpeg", "webp", "gif", "tiff", "bmp"].map((kind) => `image/${kind}`);
const PDF_TYPE = "application/pdf", THUMBNAIL_PIXELS = 192;
const FILE_CHARACTERS = MAX_CHAT_BYTES - MAX_MESSAGE_BYTES; // The files of one request have this much room.
let filesBeingRead = null; // This promise keeps files in order, and holds back a question until they are there.

const canRead = (file) => file.isPdf || modelSees();
const sizeOf = (files) => files.reduce((sum, { id }) => sum + fileData.get(id).length, 0);

function filePart({ id, name, isPdf }) {
  if (isPdf) return { type: "file", file: { filename: name, file_data: fileData.get(id) } };
  return { type: "image_url", image_url: { url: fileData.get(id) } };
}

// Returns the set of the files that can go to the model, and says in `notes` why any other cannot.
function filesToSend(files, notes) {
  const present = files.filter(({ id }) => fileData.has(id)), readable = present.filter(canRead);
  const fitting = readable.slice(-MAX_IMAGES);
  while (sizeOf(fitting) > FILE_CHARACTERS) fitting.shift();
  if (present.length < files.length) notes.push("The model no longer sees the files that a reload lost.");
  if (readable.length < present.length) notes.push("This model cannot see the images of this chat.");
  if (fitting.length < readable.length) notes.push("The model no longer sees the first files of this chat, which has too many.");
  return new Set(fitting);
}

function fileNode({ id, name, thumbnail }) {
  const isLost = !fileData.has(id), title = isLost ? `${name} (lost in a reload)` : name;
  const shown = thumbnail ? Object.assign(new Image(), { src: thumbnail, alt: title }) : element("span", "", title);
  return Object.assign(element("div", isLost ? "file stale" : "file", shown), { title });
}

function setAttached(files) {
  kept.attached = files;
  $("attached").replaceChildren(...files.map((file) => {
    const remove = Object.assign(element("button", "", "×"), { type: "button", ariaLabel: `Remove ${file.name}` });
    remove.onclick = () => {
      setAttached(kept.attached.filter((each) => each !== file));
      keep();
      $("text").focus();
    };
    const node = fileNode(file);
    node.append(remove);
    return node;
  }));
}

// Returns a small copy as a `data:` URL, which is all that the page's policy lets an image load. A file
// that the browser cannot draw, such as a TIFF, has none and is shown by its name.
async function thumbnailOf(chosen) {
  const bitmap = await createImageBitmap(chosen).catch(() => null);
  if (!bitmap) return "";
  const scale = Math.min(1, THUMBNAIL_PIXELS / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = Object.assign(element("canvas", ""), { width, height }), pen = canvas.getContext("2d");
  Object.assign(pen, { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, width, height);
  pen.drawImage(bitmap, 0, 0, width, height);
  bitmap.close();
  return canvas.toDataURL("image/jpeg", 0.8);
}

const dataUrlOf = (chosen) => new Promise((resolve, reject) => {
  const reader = new FileReader();
  reader.onload = () => resolve(reader.result);
  reader.onerror = () => reject(new Error("it cannot be read."));
  reader.readAsDataURL(chosen);
});

// Adds a file to the draft, or throws the reason why not.
async function attachOne(chosen) {
  const id = `${FILE_PREFIX}${Date.now()}:${Math.random()}`, isPdf = chosen.type === PDF_TYPE;
  if (!isPdf && !IMAGE_TYPES.includes(chosen.type)) throw new Error("it is no PDF, PNG, JPEG, WebP, GIF, TIFF or BMP.");
  if (!canRead({ isPdf })) throw new Error(`${kept.model} cannot see images.`);
  if (chosen.size > MAX_IMAGE_BYTES) throw new Error(`it is over ${MAX_IMAGE_BYTES / 2 ** 20} MiB.`);
  const [data, thumbnail] = await Promise.all([dataUrlOf(chosen), isPdf ? "" : thumbnailOf(chosen)]);
  if (kept.attached.length === MAX_IMAGES || sizeOf(kept.attached) + data.length > FILE_CHARACTERS) {
    throw new Error("this message has no room for it. Send it with the next.");
  }
  fileData.set(id, data);
  setAttached([...kept.attached, { id, name: chosen.name, isPdf, thumbnail }]);
}

function attach(files) {
  const reading = filesBeingRead = Promise.resolve(filesBeingRead).then(async () => {
    const refusals = [];
    for (const chosen of files) {
      await attachOne(chosen).catch((error) => refusals.push(`${chosen.name} was left out: ${error.message}`));
    }
    setText($("notice"), refusals.slice(0, 3).join(" ") + (refusals.length > 3 ? ` So were ${refusals.length - 3} more.` : ""));
    if (filesBeingRead === reading) filesBeingRead = null;
    keep();
  });
  $("text").focus();
}

$("attach").onclick = () => {
  $("chooser").accept = [PDF_TYPE, ...(modelSees() ? IMAGE_TYPES : [])].join();
  $("chooser").click();
};
$("chooser").onchange = () => {
  attach([...$("chooser").files]);
  $("chooser").value = ""; // The same file can then be chosen again.
};
document.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // A word processor or a spreadsheet puts a picture of the copied text beside that text.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach([...files]);
});
for (const name of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(name, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault(); // The browser would otherwise leave the page to show the file.
    document.body.classList.toggle("dropping", name === "dragover");
    if (name === "drop") attach([...event.dataTransfer.files]);
  });
}
